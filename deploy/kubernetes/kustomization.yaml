# A base. docs/kubernetes.md shows the overlay that names your image and your config.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: purser
resources:
  - namespace.yaml
  - access.yaml
  - admission.yaml
  - network.yaml
  - daemon.yaml
configMapGenerator:
  - name: purser
    files: [purser.toml]
    # A changed config then waits for `purser reload`, and does not restart every container.
    options: { disableNameSuffixHash: true }
