global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # Every API process reports the whole fleet, so one address is enough, even behind a load balancer.
  - job_name: tokenspool
    static_configs:
      - targets: ["api:8000"]
    authorization:
      # Holds TOKENSPOOL_METRICS_KEY. With --public-metrics, drop this block.
      credentials_file: /run/secrets/metrics_key
