//! Reads npy, npz and safetensors.

#![no_main]

tapeflow_fuzz::target!("a.np", "a.safetensors");
