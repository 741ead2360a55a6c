apiVersion: v1
kind: ServiceAccount
metadata:
  name: purser
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: purser
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, list, watch, delete]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [create, get, list, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: purser
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: purser }
subjects:
  - { kind: ServiceAccount, name: purser }
