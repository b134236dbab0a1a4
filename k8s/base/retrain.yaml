# Retrains on captured traffic, and waits for the canary trial to end. It needs no Ray.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: retrain
spec:
  schedule: "0 */6 * * *"
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 3600
  jobTemplate:
    spec:
      backoffLimit: 2
      activeDeadlineSeconds: 18000
      template:
        metadata:
          labels: {draftloop/role: retrain}
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            seccompProfile: {type: RuntimeDefault}
          volumes:
            - name: config
              configMap: {name: draftloop}
          containers:
            - name: retrain
              image: draftloop
              command:
                - python
                - /app/jobs/retrain.py
                - --config=/etc/draftloop/draftloop.yaml
                - --config=/etc/draftloop/hardware.yaml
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
