# Set spec.caBundle to the CA of the serving certificate, which must be valid for
# crowsnest-example.crowsnest-example.svc.
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata:
  name: v1alpha1.fleet.example.com
spec:
  group: fleet.example.com
  version: v1alpha1
  groupPriorityMinimum: 1000
  versionPriority: 15
  service: {name: crowsnest-example, namespace: crowsnest-example, port: 443}
