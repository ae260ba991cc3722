apiVersion: v1
kind: Service
metadata:
  name: crowsnest-example
  namespace: crowsnest-example
spec:
  selector: {app: crowsnest-example}
  ports:
  - {name: https, port: 443, targetPort: https}
