apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: npu-tts
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: npu-tts
