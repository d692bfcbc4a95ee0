apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - statefulset.yaml
  - service.yaml
  - disruption-budget.yaml
images:
  - name: npu-tts
    newName: registry.example.com/npu-tts  # where you pushed the image
    newTag: "1"
