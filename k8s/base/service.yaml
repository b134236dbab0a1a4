# The endpoint, at draftloop-serve-svc:8000. Serve adds replicas, and Ray's autoscaler adds pods.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: draftloop
spec:
  rayClusterDeletionDelaySeconds: 180 # after an upgrade, the old cluster's streams may finish
  excludeHeadPodFromServeSvc: true
  serveConfigV2: |
    proxy_location: EveryNode
    http_options: {host: 0.0.0.0, port: 8000}
    controller_options: # for the proxies: back-pressure, and no request's text in the object store
      runtime_env:
        env_vars:
          RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: draftloop.serve.backpressure.proxy_middleware
          RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "60"
          RAY_max_direct_call_object_size: "268435456"
          RAY_task_rpc_inlined_bytes_limit: "268435456"
    applications:
      - name: draftloop
        import_path: draftloop.serve:build_app
        route_prefix: /
        args:
          config: [/etc/draftloop/draftloop.yaml, /etc/draftloop/hardware.yaml]
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token} # needs KubeRay 1.5.1 or later
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"} # no model runs on the head
      template:
        metadata:
          labels: {draftloop/role: serve}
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
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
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
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          metadata:
            labels: {draftloop/role: serve}
          spec:
            restartPolicy: Never
            terminationGracePeriodSeconds: 150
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
                ports:
                  - {name: serve, containerPort: 8000}
                livenessProbe:
                  httpGet: {path: /api/local_raylet_healthz, port: 52365}
                  initialDelaySeconds: 60
                  timeoutSeconds: 5
                  failureThreshold: 12
                readinessProbe:
                  httpGet: {path: /-/healthz, port: 8000}
                  timeoutSeconds: 5
                lifecycle:
                  preStop:
                    exec: {command: [sleep, "120"]}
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
