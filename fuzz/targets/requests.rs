//! Gives some bytes to each op that parses images, sound, records or text.

#![no_main]

tapeflow_fuzz::target!("sample");
