//! Loads a SavedModel or a graph, runs it and differentiates it.

#![no_main]

tapeflow_fuzz::target!("saved_model", "variables", "assets", "graph", "ckpt");
