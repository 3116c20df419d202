apiVersion: apps/v1
kind: Deployment
metadata:
  name: oncegate
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: oncegate}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: oncegate}
    spec:
      terminationGracePeriodSeconds: 90  # preStop, limits.drain, and some to spare
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: oncegate}
      containers:
        - name: oncegate
          image: oncegate
          env:
            - {name: ONCEGATE_CONFIG, value: /etc/oncegate/oncegate.yaml}
          envFrom:
            - secretRef: {name: oncegate}  # REDIS_URL, ONCEGATE_ADMIN_TOKEN
          ports:
            - {name: http, containerPort: 8080}
            - {name: admin, containerPort: 8081}
          startupProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:  # patient, because a kill leaves running keys unknown
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:  # traffic keeps coming until the endpoints have caught up
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 5Gi}  # the worst case under the limits in oncegate.yaml
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/oncegate, readOnly: true}
            - {name: spool, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: oncegate}
        - name: spool
          emptyDir: {sizeLimit: 9Gi}  # likewise
