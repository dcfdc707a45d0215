# Prometheus alerts on what `cgdev metrics` writes. Name this file under rule_files.
groups:
  - name: cgdev
    rules:
      - alert: CgdevJobNotConfined
        expr: cgdev_check_findings{severity="fault", cause=~"filter-.*|process-outside|lease-lost"} > 0
        labels: {severity: critical}
        annotations:
          summary: "A job on {{ $labels.instance }} is not confined ({{ $labels.cause }})"
          description: Run cgdev check there.

      - alert: CgdevJobBeganInAuditMode
        expr: cgdev_job_audited == 1 and on (instance) cgdev_mode{mode="enforce"} == 1
        labels: {severity: warning}
        annotations:
          summary: "Job {{ $labels.job_id }} on {{ $labels.instance }} is not confined"
          description: It began in audit mode, and stays in it until it ends.

      - alert: CgdevCardDead
        expr: cgdev_device_health{level="isolated"} == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} needs an operator"
          description: Run cgdev health there.

      # A drain and a reset often cure these, so they have an hour.
      - alert: CgdevCardOutOfService
        expr: max without (level) (cgdev_device_health{level=~"restart-.*|pre-isolated"}) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} has been faulty for an hour"
          description: Run cgdev health there.

      - alert: CgdevCardKeepsFailing
        expr: increase(cgdev_faults_total{blame="card"}[1d]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} had 3 or more faults in a day"
          description: Run cgdev history --device {{ $labels.device }} there.

      - alert: CgdevCheckFails
        expr: cgdev_check_findings{severity="fault", cause!~"filter-.*|process-outside|lease-lost"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "cgdev check finds a fault on {{ $labels.instance }} ({{ $labels.cause }})"
          description: Run cgdev check there.

      # When the command fails, the last file stays.
      - alert: CgdevMetricsStale
        expr: time() - node_textfile_mtime_seconds{file=~"(.*/)?cgdev.prom"} > 600
        labels: {severity: warning}
        annotations:
          summary: "cgdev metrics has not run on {{ $labels.instance }} for 10 minutes"
          description: Run it by hand there, to see its error.
