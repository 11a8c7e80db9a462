//! Loads one of Keras's own files, and runs, trains and saves its model.

#![no_main]

tapeflow_fuzz::target!("config.json", "metadata.json", "model.weights.h5", "a.keras", "a.h5");
