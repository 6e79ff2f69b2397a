# Adds the guard to a vendor's webhook pod. List the vendor's manifests in `resources`, and change
# the names, the Secret and the port in the other files to match them.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - vendor.yaml
patches:
  - path: patch.yaml
configMapGenerator:
  - name: webhook-guard
    namespace: gmsa
    files: [config.yaml]
images:
  # Set newName to the repository that you pushed the image to.
  - {name: webhook-guard, newTag: 0.1.0}
