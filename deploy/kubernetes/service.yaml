apiVersion: v1
kind: Service
metadata:
  name: npu-tts
  labels:
    app.kubernetes.io/name: npu-tts
spec:
  selector:
    app.kubernetes.io/name: npu-tts
  ports:
    - name: http
      port: 8000
      targetPort: http
