# The daemon beside a Ray head, and one GPU worker for each base that should stay resident.
# Push the image from deploy/Dockerfile to your own registry, and name it in place of loraguard:0.1.0.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: loraguard-state
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 100Gi
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: loraguard
spec:
  rayVersion: "2.61.0" # The version in requirements.lock.
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"
      include-dashboard: "false"
    template:
      metadata:
        labels:
          app: loraguard
      spec:
        securityContext: &unprivileged
          runAsNonRoot: true
          runAsUser: 10001
          fsGroup: 10001
        containers:
          - name: head
            image: loraguard:0.1.0
            resources:
              limits: {cpu: "1", memory: 4Gi}
            # The node's agent, from ray[default], serves this path. An older operator's default
            # probes would query the dashboard, which is disabled.
            livenessProbe: &liveness
              httpGet: &health {path: /api/healthz, port: 52365}
              initialDelaySeconds: 30
              timeoutSeconds: 5
              failureThreshold: 30
            readinessProbe: &readiness
              httpGet: *health
              initialDelaySeconds: 10
              timeoutSeconds: 5
              failureThreshold: 5
            volumeMounts:
              - &sockets {name: ray-sockets, mountPath: /tmp/ray}
          - name: daemon
            image: loraguard:0.1.0
            args: [daemon]
            env:
              - {name: LORAGUARD_RAY_ADDRESS, value: "127.0.0.1:6379"}
              - name: LORAGUARD_HUB_TOKEN
                valueFrom:
                  secretKeyRef: {name: loraguard, key: hub-token, optional: true}
            resources:
              limits: {cpu: "2", memory: 8Gi}
            livenessProbe:
              httpGet: {path: /healthz, port: 9464}
              initialDelaySeconds: 60
              periodSeconds: 60
            volumeMounts:
              - *sockets
              - {name: shared-mem, mountPath: /dev/shm}
              - {name: state, mountPath: /var/lib/loraguard}
        volumes:
          - {name: ray-sockets, emptyDir: {}}
          - {name: shared-mem, emptyDir: {medium: Memory}}
          - {name: state, persistentVolumeClaim: {claimName: loraguard-state}}
  workerGroupSpecs:
    - groupName: bases
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams: {}
      template:
        metadata:
          labels:
            app: loraguard
        spec:
          securityContext: *unprivileged
          containers:
            - name: worker
              image: loraguard:0.1.0
              resources:
                limits: {cpu: "4", memory: 32Gi, nvidia.com/gpu: "1"}
              livenessProbe: *liveness
              readinessProbe: *readiness
---
# Workers receive the keys' packets and the Hub token, and Ray runs whatever reaches its ports.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: loraguard
spec:
  podSelector:
    matchLabels:
      app: loraguard
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app: loraguard
    - ports:
        - port: 9464
