# `kgcover schedule` serves these deployments; `prefect deploy --all` gives them to a work pool.
# Their name and schedules come from configs/settings.yaml.
name: kgcover

build:
  - flows.deployments.values: {id: settings}

pull:
  - prefect.deployments.steps.set_working_directory: {directory: "{{ settings.root }}"}

definitions:
  pool: &pool
    name: kgcover
    job_variables: {env: {DO_NOT_TRACK: "1"}}
  from_event: &from_event
    reason: "{{ event.payload.reason | string }}"
    check:
      __prefect_kind: json
      value: {__prefect_kind: jinja, template: "{{ event.payload.check | tojson }}"}

deployments:
  - name: "{{ settings.name }}"
    entrypoint: flows/jobs.py:ingest
    work_pool: *pool
    schedules:
      - cron: "{{ settings.ingest.cron }}"
        active: "{{ settings.ingest.active }}"
        timezone: "{{ settings.timezone }}"
  - name: "{{ settings.name }}"
    entrypoint: flows/jobs.py:monitor
    work_pool: *pool
    schedules:
      - cron: "{{ settings.monitor.cron }}"
        active: "{{ settings.monitor.active }}"
        timezone: "{{ settings.timezone }}"
  - name: "{{ settings.name }}"
    entrypoint: flows/jobs.py:recalibrate
    work_pool: *pool
    triggers:
      - type: event
        name: "{{ settings.name }}: recalibrate when coverage falls"
        description: Monitoring found that coverage is under target, or that thresholds can improve.
        expect: [kgcover.drift]
        match: {prefect.resource.id: "{{ settings.resource }}"}
        parameters: *from_event
  - name: "{{ settings.name }}"
    entrypoint: flows/jobs.py:retrain
    work_pool: *pool
    schedules:
      - cron: "{{ settings.retrain.cron }}"
        active: "{{ settings.retrain.active }}"
        timezone: "{{ settings.timezone }}"
    triggers:
      - type: event
        name: "{{ settings.name }}: retrain when the model is stale"
        description: Monitoring found that recalibration alone is not enough.
        expect: [kgcover.retrain]
        match: {prefect.resource.id: "{{ settings.resource }}"}
        parameters: *from_event
  - name: "{{ settings.name }}"
    entrypoint: flows/jobs.py:refresh
    work_pool: *pool
    schedules:
      - cron: "{{ settings.refresh.cron }}"
        active: "{{ settings.refresh.active }}"
        timezone: "{{ settings.timezone }}"
  - name: "{{ settings.name }}"
    entrypoint: flows/sweeps.py:sweep
    work_pool: *pool
