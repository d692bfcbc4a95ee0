# A StatefulSet gives each pod its own cache on any storage class, and its rolling update needs no spare card.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: npu-tts
spec:
  replicas: 2
  serviceName: npu-tts
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: npu-tts
  template:
    metadata:
      labels:
        app.kubernetes.io/name: npu-tts
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # 5 s of preStop, 60 s of --shutdown-timeout, the supervisor's own 30 s, and a margin.
      terminationGracePeriodSeconds: 105
      # Or the Service would add variables that begin with NPU_TTS_, as our settings do.
      enableServiceLinks: false
      automountServiceAccountToken: false
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: npu-tts
      containers:
        - name: server
          image: npu-tts
          args:
            - serve
            - Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice
            - --host=0.0.0.0
            - --port=8000
            - --shutdown-timeout=60
            # After a failure, Kubernetes starts the fast pipeline again. The safe profile could not take this pod's share.
            - --no-fallback
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef:
                  name: npu-tts
                  key: api-key
          ports:
            - name: http
              containerPort: 8000
          resources:
            # The Ascend device plugin gives out cards under this name. On a 310P it is huawei.com/Ascend310P.
            requests:
              huawei.com/Ascend910: 1
              cpu: 4
              memory: 32Gi
            # There is no limit on the CPU, because a host that is throttled leaves gaps in the audio.
            limits:
              huawei.com/Ascend910: 1
              memory: 32Gi
          # The supervisor has its own deadlines for the start and the canaries. This one is only a backstop.
          startupProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 720
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          # The supervisor notices a hang before this does, and prints the stacks before it exits.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 8
          lifecycle:
            # The Service needs a moment to forget the pod. Until then, the server must still take requests.
            preStop:
              exec:
                command: [sleep, "5"]
          securityContext:
            allowPrivilegeEscalation: false
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 30Gi
