apiVersion: v1
kind: ConfigMap
metadata:
  name: haltline-control
data:
  control.json: |
    {"mode": "enforce"}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: haltline
spec:
  replicas: 3
  # A roll-out needs no spare GPU.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  progressDeadlineSeconds: 1800
  selector:
    matchLabels: {app.kubernetes.io/name: haltline}
  template:
    metadata:
      labels: {app.kubernetes.io/name: haltline}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The pause before SIGTERM, the 30 s drain, and time to exit.
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      # GPU nodes are usually tainted, to keep other pods off them.
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: haltline}
      containers:
        - name: haltline
          image: haltline
          args:
            - serve
            - Qwen/Qwen2.5-7B-Instruct
            - --host=0.0.0.0
            - --bundle=/bundles/v1
            - --control=/etc/haltline/control.json
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: haltline, key: api-key}
            - name: HALTLINE_OPERATOR_KEY
              valueFrom:
                secretKeyRef: {name: haltline, key: operator-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: haltline, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          # Up to 20 minutes to download, compile and pass the self-test.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 4
          lifecycle:
            # Lets the Service stop sending requests before the drain begins.
            preStop:
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: "4", memory: 24Gi, ephemeral-storage: 30Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            # No subPath: a file mounted that way never sees an update.
            - {name: control, mountPath: /etc/haltline, readOnly: true}
            - {name: bundles, mountPath: /bundles, readOnly: true}
            - {name: cache, mountPath: /home/haltline/.cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: control
          configMap: {name: haltline-control}
        - name: bundles
          persistentVolumeClaim: {claimName: haltline-bundles, readOnly: true}
        - name: cache
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 4Gi}
