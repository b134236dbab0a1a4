# The endpoint of configs/cluster.yaml. Every node has draftloop, and the head has that file and
# DRAFTLOOP_API_KEY.
#
#   serve deploy serving/cluster.yaml
proxy_location: EveryNode
http_options:
  host: 0.0.0.0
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
    args:
      config: [/app/configs/cluster.yaml]
