//! Reads a TFRecord file, and parses its examples.

#![no_main]

tapeflow_fuzz::target!("a.tfrecord");
