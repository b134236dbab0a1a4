# The endpoint with a vLLM in each replica, on a running Ray cluster of one node with two or four
# GPUs. `backend.python` names an environment that has vLLM and plugin/.
#
#   serve deploy serving/vllm.yaml
http_options:
  host: 127.0.0.1 # Serve would listen on every interface. Set API keys before you allow that
  port: 8000
controller_options: # for the proxies: back-pressure, and no request's text in the object store
  runtime_env:
    env_vars:
      RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: draftloop.serve.backpressure.proxy_middleware
      RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "60"
      RAY_max_direct_call_object_size: "268435456"
      RAY_task_rpc_inlined_bytes_limit: "268435456"
applications:
  - name: draftloop
    import_path: draftloop.serve:build_app
    route_prefix: /
    args: # the keys of a config file
      target: Qwen/Qwen3-8B
      home: ~/.draftloop
      backend:
        kind: vllm
        python: /opt/vllm/bin/python
        args: [--tensor-parallel-size=2, --max-num-seqs=128] # so each replica asks for two GPUs
      serve:
        replicas: "1:2"
        capture: true
      stages:
        serve: {gpus: 1} # whole GPUs
