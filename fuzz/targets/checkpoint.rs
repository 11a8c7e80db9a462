//! Reads and restores a checkpoint.

#![no_main]

tapeflow_fuzz::target!("checkpoint", "ckpt");
