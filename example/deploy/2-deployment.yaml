# Bring an image built from the Dockerfile, an etcd, and the two Secrets under "volumes".
apiVersion: apps/v1
kind: Deployment
metadata:
  name: crowsnest-example
  namespace: crowsnest-example
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: crowsnest-example}
  template:
    metadata:
      labels: {app: crowsnest-example}
    spec:
      serviceAccountName: crowsnest-example
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
      - name: server
        image: crowsnest-example:dev
        args:
        - --aggregated
        - --bind-address=0.0.0.0
        - --secure-port=8443
        - --tls-cert-file=/etc/serving/tls.crt
        - --tls-private-key-file=/etc/serving/tls.key
        - --etcd-servers=https://etcd.crowsnest-example.svc:2379
        - --etcd-cafile=/etc/etcd/ca.crt
        - --etcd-certfile=/etc/etcd/tls.crt
        - --etcd-keyfile=/etc/etcd/tls.key
        # Keeps serving until the Service has stopped sending connections here.
        - --shutdown-delay-duration=5s
        # Clusters before 1.36 lack this plugin's API, and the server would never get ready.
        - --disable-admission-plugins=MutatingAdmissionPolicy
        env:
        # The cache sizes its default memory budget from this.
        - {name: GOMEMLIMIT, value: 400MiB}
        ports:
        - {name: https, containerPort: 8443}
        # /readyz fails until the caches are filled.
        readinessProbe:
          httpGet: {scheme: HTTPS, port: https, path: /readyz}
          periodSeconds: 2
        # A restart does not mend etcd, and would end the watches that outlive its outage.
        livenessProbe:
          httpGet: {scheme: HTTPS, port: https, path: "/livez?exclude=etcd"}
        resources:
          requests: {cpu: 100m, memory: 128Mi}
          limits: {memory: 512Mi}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
        volumeMounts:
        - {name: serving, mountPath: /etc/serving, readOnly: true}
        - {name: etcd, mountPath: /etc/etcd, readOnly: true}
      volumes:
      - name: serving
        secret: {secretName: crowsnest-example-serving}
      - name: etcd
        secret: {secretName: crowsnest-example-etcd}
