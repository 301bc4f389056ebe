global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # One gateway reports every worker of the deployment.
  - job_name: headrace
    static_configs: [{targets: ["gateway:8000"]}]
    authorization: {credentials_file: /run/headrace.key}
