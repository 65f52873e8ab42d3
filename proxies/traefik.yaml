# Traefik asks Weir about each request. Run `traefik` in the folder that has this file.
# To use it with a Traefik that you have set up already, give it to the file provider, which reads only `http`.
# It needs Traefik 3.6.9 or 2.11.38. For an older one, remove maxResponseBodySize.
# If Weir is unavailable, every request gets 500: Traefik cannot fail open. So run Weir beside each Traefik.
# Only a denied request gets the quota headers.

# Traefik takes a file of this name for its static configuration, and then ignores its command line.
entryPoints:
  web:
    address: 127.0.0.1:8000
    forwardedHeaders:
      # List your load balancers here.
      trustedIPs: []
providers:
  file:
    filename: traefik.yaml
global:
  checkNewVersion: false

http:
  routers:
    app:
      rule: PathPrefix(`/`)
      middlewares: [weir-unforged, weir]
      service: app

  middlewares:
    # A trusted load balancer passes on these headers from its clients, and Traefik would hand them to Weir.
    weir-unforged:
      headers:
        customRequestHeaders:
          X-Forwarded-Host: ""
          X-Forwarded-Method: ""
          X-Forwarded-Uri: ""
    weir:
      forwardAuth:
        address: http://127.0.0.1:8082/check
        # This keeps the client's address behind a load balancer. Weir must trust that balancer too.
        trustForwardHeader: true
        maxResponseBodySize: 65536

  services:
    app:
      loadBalancer:
        servers:
          - url: http://127.0.0.1:3000
