# As k8s/gpu, but each serving pod runs vLLM, on two GPUs. k8s/Dockerfile says how to build the image.
#
#   kubectl apply -k k8s/vllm
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: draftloop
resources: [../gpu]
images:
  - {name: draftloop, newTag: vllm} # add newName, for where you have pushed it
configMapGenerator:
  - name: draftloop
    behavior: merge
    files: [hardware.yaml]
patches:
  - target: {kind: RayService}
    patch: |
      - op: replace
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
        value:
          requests: {cpu: "8", memory: 96Gi, nvidia.com/gpu: "2"}
          limits: {cpu: "8", memory: 96Gi, nvidia.com/gpu: "2"}
