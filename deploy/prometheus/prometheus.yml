global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: haltline
    authorization:
      credentials_file: /run/secrets/operator-key
    static_configs:
      - targets: ["haltline:8000"]
