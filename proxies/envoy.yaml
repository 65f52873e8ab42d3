# Envoy asks Weir about each request, through ext_authz. Run it with `envoy -c envoy.yaml`, in 1.31 or later.
# If Weir is unavailable, requests pass without a limit.
# So do those that Weir answers with 503, unless you set failure_mode_allow to false.

static_resources:
  listeners:
    - address: { socket_address: { address: 127.0.0.1, port_value: 8000 } }
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: ingress
                # This appends the peer to X-Forwarded-For.
                use_remote_address: true
                # No client counts as internal, so none can steer Envoy with x-envoy-* headers.
                internal_address_config: { cidr_ranges: [{ address_prefix: 0.0.0.0, prefix_len: 32 }] }
                route_config:
                  virtual_hosts:
                    - name: app
                      domains: ["*"]
                      routes: [{ match: { prefix: / }, route: { cluster: app } }]
                http_filters:
                  - name: envoy.filters.http.ext_authz
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_authz.v3.ExtAuthz
                      failure_mode_allow: true
                      # Without failure_mode_allow, the client would get 403.
                      status_on_error: { code: ServiceUnavailable }
                      # Otherwise Envoy joins the values of a header that is sent twice, and they make a new key.
                      encode_raw_headers: true
                      # Keys, conditions and method overrides can be in any header.
                      allowed_headers: { patterns: [{ safe_regex: { regex: ".*" } }] }
                      # With x-envoy-upstream-rq-timeout-ms, a client could make the call to Weir fail, and so pass.
                      disallowed_headers:
                        patterns: [{ exact: connection }, { exact: expect }, { exact: upgrade }, { prefix: x-envoy- }]
                      http_service:
                        # Weir holds a request back for 4 s at most.
                        server_uri: { uri: weir, cluster: weir, timeout: 5s }
                        path_prefix: /envoy
                        authorization_response:
                          allowed_client_headers_on_success: { patterns: [{ prefix: ratelimit }, { prefix: x-ratelimit }] }
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
    - name: app
      load_assignment:
        cluster_name: app
        endpoints:
          - lb_endpoints:
              - endpoint: { address: { socket_address: { address: 127.0.0.1, port_value: 3000 } } }
    - name: weir
      # By default, a call fails when 1,024 are open or waiting. A flood could then pass without a limit.
      circuit_breakers:
        thresholds: [{ max_connections: 20000, max_pending_requests: 1000000000, max_requests: 1000000000 }]
      # Weir closes a connection that has been idle for 75 s. Envoy must close it first, or a call could fail.
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          common_http_protocol_options: { idle_timeout: 60s }
          explicit_http_config: { http_protocol_options: {} }
      load_assignment:
        cluster_name: weir
        endpoints:
          - lb_endpoints:
              - endpoint: { address: { socket_address: { address: 127.0.0.1, port_value: 8082 } } }
