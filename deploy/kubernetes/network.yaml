# The pods of agents and tools connect to nothing, and hear only their provider. Whatever their
# `network` allows travels on that link.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: purser-pods
spec:
  podSelector:
    matchExpressions:
      - { key: purser/provider, operator: Exists }
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: purser }
      ports:
        - { protocol: TCP, port: 61002 }
