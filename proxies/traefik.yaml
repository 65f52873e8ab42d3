# Traefik asks Weir about each request. Load this file with --providers.file.filename.
# It needs Traefik 3.6.9 or 2.11.38. For an older one, remove maxResponseBodySize.
# If Weir is unavailable, every request gets 500: Traefik cannot fail open. So run Weir beside each Traefik.
# Only a denied request gets the quota headers.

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
