from npu_tts.cli import main

main()
