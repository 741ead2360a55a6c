apiVersion: v1
kind: Namespace
metadata:
  name: purser
  labels:
    # The baseline level forbids NET_ADMIN, with which each pod's first container closes its
    # network. admission.yaml holds Purser to the rest.
    pod-security.kubernetes.io/enforce: privileged
