apiVersion: v1
kind: ServiceAccount
metadata:
  name: crowsnest-example
  namespace: crowsnest-example
---
# Lets the server ask the kube-apiserver who a client is and what it may do.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: crowsnest-example:auth-delegator
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:auth-delegator"}
subjects:
- {kind: ServiceAccount, name: crowsnest-example, namespace: crowsnest-example}
---
# Lets it read the CA by which it knows the kube-apiserver's proxy.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: crowsnest-example:authentication-reader
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: extension-apiserver-authentication-reader}
subjects:
- {kind: ServiceAccount, name: crowsnest-example, namespace: crowsnest-example}
---
# What admission, and priority and fairness, are configured from.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: crowsnest-example:server
rules:
- apiGroups: [""]
  resources: [namespaces]
  verbs: [get, list, watch]
- apiGroups: [admissionregistration.k8s.io]
  resources:
  - mutatingadmissionpolicies
  - mutatingadmissionpolicybindings
  - mutatingwebhookconfigurations
  - validatingadmissionpolicies
  - validatingadmissionpolicybindings
  - validatingwebhookconfigurations
  verbs: [get, list, watch]
- apiGroups: [flowcontrol.apiserver.k8s.io]
  resources: [flowschemas, prioritylevelconfigurations]
  verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: crowsnest-example:server
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "crowsnest-example:server"}
subjects:
- {kind: ServiceAccount, name: crowsnest-example, namespace: crowsnest-example}
---
# The next two roles are for you to bind.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: crowsnest-example:view
rules:
- apiGroups: [fleet.example.com]
  resources: [ships, harbors]
  verbs: [get, list, watch]
- nonResourceURLs: [/crowsnest/stream]
  verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: crowsnest-example:monitor
rules:
- nonResourceURLs: [/debug/crowsnest, /metrics]
  verbs: [get]
