apiVersion: v1
kind: Service
metadata:
  name: purser
spec:
  clusterIP: None
  selector: { app.kubernetes.io/name: purser }
  ports:
    - { name: http, port: 7411 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: purser
spec:
  # Each replica would have a vault of its own, and rotate the same logins.
  replicas: 1
  serviceName: purser
  # With the default, a pod that a bad config keeps from being ready is never replaced.
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app.kubernetes.io/name: purser }
  template:
    metadata:
      labels: { app.kubernetes.io/name: purser }
    spec:
      serviceAccountName: purser
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        # Otherwise each start would open the state's files to the group.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: purser
          image: purser
          env:
            - name: PURSER_POD
              valueFrom: { fieldRef: { fieldPath: metadata.name } }
          ports:
            - { name: http, containerPort: 7411 }
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            timeoutSeconds: 5
          resources:
            requests: { cpu: 100m, memory: 128Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - { name: config, mountPath: /etc/purser, readOnly: true }
            - { name: key, mountPath: /run/purser, readOnly: true }
            - { name: state, mountPath: /var/lib/purser }
      volumes:
        - name: config
          configMap: { name: purser }
        - name: key
          secret: { secretName: purser-vault-key, defaultMode: 0440 }
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 1Gi }
