# Like kubernetes.yaml, but the run is in a bucket, so the pods share no volume. For Kubernetes 1.29 or later.
# Set the image and the run_dir. Put AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and any AWS_ENDPOINT_URL in s3.env. Then:
#
#   kubectl create secret generic dtrainer --from-env-file=s3.env
#   kubectl apply -f launch/kubernetes-s3.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: dtrainer
data:
  run.yaml: |
    trainer:
      max_steps: 2000
      global_batch_size: 64
      checkpoint_every: 15 min
---
# Gives each pod a name in DNS: <job>-<index>.<service>.
apiVersion: v1
kind: Service
metadata:
  name: dtrainer
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: dtrainer
---
apiVersion: batch/v1
kind: Job
metadata:
  name: dtrainer
spec:
  completionMode: Indexed
  # Set these two, and NODES below, to the number of pods.
  completions: 2
  parallelism: 2
  # When one pod stops or fails, the others exit too. They are replaced, and the run resumes. Each may fail this often.
  backoffLimitPerIndex: 6
  maxFailedIndexes: 0
  # An eviction is no failure. Neither is the status of the other pods, which saved and stopped because of it.
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
      - action: Ignore
        onExitCodes: {containerName: trainer, operator: In, values: [143]}
  # Replace a pod only once it has exited. While it is still saving, it has the run folder locked.
  podReplacementPolicy: Failed
  template:
    spec:
      subdomain: dtrainer
      restartPolicy: Never
      # Keep this longer than TORCH_ELASTIC_SHUTDOWN_TIMEOUT, which is the time that the ranks get to save.
      terminationGracePeriodSeconds: 300
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
      containers:
        - name: trainer
          image: dtrainer:cuda
          env:
            - {name: NODES, value: "2"}
            - {name: RANKS_PER_NODE, value: gpu}
            - {name: FIRST_POD, value: dtrainer-0.dtrainer}
            - {name: PORT, value: "29500"}
            - {name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT, value: "240"}
          envFrom:
            - secretRef: {name: dtrainer}
          # This is torchrun, but it passes on the ranks' exit status. Kubernetes sets JOB_COMPLETION_INDEX.
          command: [tini, --, python, -m, dtrainer.torchrun]
          args:
            - --nnodes=$(NODES)
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --nproc-per-node=$(RANKS_PER_NODE)
            - --master-addr=$(FIRST_POD)
            - --master-port=$(PORT)
            # How many seconds to wait for a missing pod, for which the cluster may have to add a machine.
            - --rdzv-conf=timeout=3600
            - -m
            - dtrainer.launch
            - --config=config/run.yaml
            - --trainer.run_dir=s3://bucket/runs/gpt
          workingDir: /workspace
          resources:
            requests:
              cpu: "4"
              memory: 16Gi
            limits:
              memory: 16Gi
              nvidia.com/gpu: 1
          volumeMounts:
            - {name: config, mountPath: /workspace/config}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: config
          configMap:
            name: dtrainer
        # Shared memory for DataLoader workers and NCCL. It counts towards the memory limit.
        - name: shared-memory
          emptyDir:
            medium: Memory
            sizeLimit: 4Gi
