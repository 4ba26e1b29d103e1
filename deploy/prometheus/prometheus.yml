# In Compose, and for a headless Service in Kubernetes, a service's name has one DNS record per replica.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: gateway
    dns_sd_configs:
      - {names: [gateway], type: A, port: 8000, refresh_interval: 5s}

  - job_name: stages
    dns_sd_configs:
      - {names: [thinker, talker, code2wav, diffusion, vision], type: A, port: 9400, refresh_interval: 5s}
    # Adds the label `stage` to `up` and `process_*`. A stage's own label takes precedence.
    honor_labels: true
    relabel_configs:
      - {source_labels: [__meta_dns_name], target_label: stage}
