# The first distillation, on a cluster of its own. A new attempt resumes from the bucket.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: distill
spec:
  entrypoint: >-
    python /app/jobs/distill.py
    --config /etc/draftloop/draftloop.yaml --config /etc/draftloop/hardware.yaml
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  submitterPodTemplate:
    metadata:
      labels: {draftloop/role: distill}
    spec:
      restartPolicy: Never
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: submitter
          image: draftloop
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token} # needs KubeRay 1.5.1 or later
    headGroupSpec:
      rayStartParams: {num-cpus: "0"} # no model runs on the head
      template:
        metadata:
          labels: {draftloop/role: distill}
        spec:
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            seccompProfile: {type: RuntimeDefault}
          volumes:
            - name: config
              configMap: {name: draftloop}
          containers:
            - name: head
              image: draftloop
              livenessProbe:
                httpGet: {path: /api/local_raylet_healthz, port: 52365}
                initialDelaySeconds: 60
                timeoutSeconds: 5
                failureThreshold: 12
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
              envFrom:
                - secretRef: {name: draftloop}
              volumeMounts:
                - {name: config, mountPath: /etc/draftloop, readOnly: true}
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
    workerGroupSpecs:
      - groupName: workers
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          metadata:
            labels: {draftloop/role: distill}
          spec:
            securityContext:
              runAsNonRoot: true
              runAsUser: 1000
              seccompProfile: {type: RuntimeDefault}
            volumes:
              - name: config
                configMap: {name: draftloop}
            containers:
              - name: worker
                image: draftloop
                livenessProbe:
                  httpGet: {path: /api/local_raylet_healthz, port: 52365}
                  initialDelaySeconds: 60
                  timeoutSeconds: 5
                  failureThreshold: 12
                resources:
                  requests: {cpu: "4", memory: 8Gi}
                  limits: {cpu: "4", memory: 8Gi}
                envFrom:
                  - secretRef: {name: draftloop}
                volumeMounts:
                  - {name: config, mountPath: /etc/draftloop, readOnly: true}
                securityContext:
                  allowPrivilegeEscalation: false
                  capabilities: {drop: [ALL]}
