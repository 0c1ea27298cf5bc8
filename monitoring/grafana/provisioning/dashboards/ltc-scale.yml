apiVersion: 1

providers:
  - name: ltc-scale
    type: file
    options:
      path: /dashboards
