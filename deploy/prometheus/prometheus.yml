global:
  scrape_interval: 5s
  evaluation_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: oncegate  # the alerts go by this name
    static_configs:
      - targets: ["gateway:8081"]
        labels: {namespace: compose}  # one for each deployment, so that the alerts and the dashboard keep them apart
