"""Our answer to a setting from the vocabulary of DeepSpeed or Hugging Face."""

_ANSWERS = {
    "train.accumulate": "gradient_accumulation_steps",
    "train.recompute": "gradient_checkpointing activation_checkpointing",
    "train.zero": "zero_optimization zero_stage deepspeed deepspeed_config fsdp",
    "monitoring.trackers": "report_to log_with tensorboard wandb mlflow",
    "train.batch_per_domain": "per_device_train_batch_size train_micro_batch_size_per_gpu train_batch_size batch_size",
    "train.clip_norm": "gradient_clipping max_grad_norm",
    "train.precision": "fp16 bf16 bfloat16 mixed_precision amp",
    "train.epochs": "num_train_epochs num_epochs",
    "train.steps": "max_train_steps total_num_steps",
    "train.learning_rate": "lr",
    "train.optimizer": "optim",
    "train.schedule": "lr_scheduler_type lr_scheduler scheduler",
    "train.warmup": "warmup_ratio warmup_steps warmup_num_steps",
    "train.compile": "torch_compile",
    "train.checkpoint_every": "save_steps checkpointing_steps",
    "train.keep_checkpoints": "save_total_limit",
    "train.log_every": "logging_steps steps_per_print",
    "train.evaluations": "eval_steps eval_strategy evaluation_strategy",
    "data.threads": "dataloader_num_workers num_workers",
    "model.backbone": "model_name_or_path",
    "run.dir": "output_dir resume_from_checkpoint",
}
_OURS = {theirs: ours for ours, keys in _ANSWERS.items() for theirs in keys.split()}


def our_setting(theirs: str) -> str:
    """The remedy, or nothing for any other key. `theirs` may be a flag, or dotted, as `zero_optimization.stage` is."""
    parts = theirs.lstrip("-").replace("-", "_").split(".")
    ours = next((_OURS[part] for part in reversed(parts) if part in _OURS), None)
    return f"Here that is '{ours}'; `ltc-scale config` gives its values." if ours else ""
