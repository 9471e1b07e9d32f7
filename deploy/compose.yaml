name: loraguard

services:
  daemon: &service
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    image: loraguard
    restart: unless-stopped
    stop_grace_period: 2m
    environment:
      LORAGUARD_SETTINGS: /etc/loraguard.toml
      LORAGUARD_HUB_TOKEN: ${LORAGUARD_HUB_TOKEN:-}
    ports:
      - 127.0.0.1:9464:9464
    volumes:
      - state:/var/lib/loraguard
      - ./loraguard.toml:/etc/loraguard.toml:ro
    read_only: true
    tmpfs:
      - /tmp
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true

  # Put an HTTPS proxy in front of it, and set LORAGUARD_PORTAL_URL to the proxy's address.
  portal:
    <<: *service
    command: [serve, --host, 0.0.0.0]
    environment:
      LORAGUARD_SETTINGS: /etc/loraguard.toml
      LORAGUARD_PORTAL_URL: ${LORAGUARD_PORTAL_URL:-}
      # A proxy on the host connects from the network's gateway. Unless the portal trusts that
      # address, all clients share one limit on failed sign-ins.
      FORWARDED_ALLOW_IPS: ${FORWARDED_ALLOW_IPS:-172.30.94.1}
    ports:
      - 127.0.0.1:8080:8080
    healthcheck:
      disable: true
    profiles: [portal]

networks:
  default:
    ipam:
      config:
        - subnet: 172.30.94.0/24
          gateway: 172.30.94.1

volumes:
  state:
