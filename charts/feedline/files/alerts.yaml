groups:
  - name: feedline
    rules:
      - alert: FeedlineTrainersStarved
        # Without "> 0", a loader that is open but not in use would lower the average.
        expr: >-
          avg by (namespace, data_service, trainer, pipeline)
          (rate(feedline_reader_wait_seconds_total[5m]) > 0) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            Trainers wait {{ $value | humanizePercentage }} of their time for {{ $labels.pipeline }}.
            For the cause, and the number of workers that would end it, run: kubectl exec
            -n {{ $labels.namespace }} deployment/{{ $labels.data_service }}-dispatcher
            -- feedline status localhost:5050

      - alert: FeedlineReadersWithoutWorkers
        expr: max by (namespace, data_service, pipeline) (feedline_bottleneck{kind="no workers"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            Trainers ask for {{ $labels.pipeline }}, and no worker offers it. Scale the workers up, or
            see why they do not start: kubectl describe -n {{ $labels.namespace }}
            dataservice/{{ $labels.data_service }}

      - alert: FeedlineProcessCrashLoop
        expr: sum by (namespace, data_service, pod) (increase(feedline_worker_restarts_total[15m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: >-
            A worker's processes keep dying. If SIGKILL ends them, raise the pod's memory limit or lower
            workers.processes. See how they end: kubectl logs -n {{ $labels.namespace }} {{ $labels.pod }}

      - alert: FeedlineStageFailures
        expr: sum by (namespace, data_service) (increase(feedline_worker_failures_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            A stage fails on the workers of {{ $labels.namespace }}/{{ $labels.data_service }}. Read the
            PipelineError in the trainer's log, which names the stage and the record, and compute that step
            again with feedline debug.

      - alert: FeedlineDispatcherDown
        # Not "up == 0": a dispatcher with no pod has no such series.
        expr: >-
          group by (namespace, data_service) (up{data_service!="", container=~"dispatcher|worker"})
          unless on (namespace, data_service) up{container="dispatcher"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            The dispatcher does not answer, so new trainers cannot start and running ones find no new
            workers. See why: kubectl describe -n {{ $labels.namespace }}
            dataservice/{{ $labels.data_service }}
