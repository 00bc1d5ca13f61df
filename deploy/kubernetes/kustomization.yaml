apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - server.yaml
  - service.yaml
  - storage.yaml
  - monitoring.yaml
images:
  # Where you pushed the image that the Dockerfile builds.
  - name: haltline
    newName: registry.example.com/haltline
    newTag: 0.1.0
