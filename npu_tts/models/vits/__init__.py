"""The parts of VITS, for any port that has them: the text encoder, the duration predictor, the flow and HiFi-GAN.

Signals are (batch, steps, channels) throughout, so every convolution is a matmul.
"""
