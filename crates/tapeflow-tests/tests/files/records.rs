use std::fs;

use tapeflow::data::{Compression, RecordReader, RecordWriter, parse_example};
use tapeflow::io::NamedTensors;

use crate::prelude::*;
use crate::{fixture, handover, listing, scratch};

fn records(path: impl AsRef<std::path::Path>) -> Result<Vec<Vec<u8>>> {
    RecordReader::open(path)?.collect()
}

#[test]
fn tensorflows_examples_are_read_in_each_compression() -> Result<()> {
    for name in ["plain", "gzip", "zlib"] {
        let records = records(fixture(&format!("records/{name}.tfrecord")))?;
        assert_eq!(records.len(), 3);
        for (i, record) in records.iter().enumerate() {
            let example = parse_example(record)?;
            assert_eq!(example["label"].to_vec::<i64>()?, [i as i64, -(1 << 40)]);
            assert_eq!(example["pixels"].to_vec::<f32>()?, vec![0.5; i]);
            assert_eq!(example["word"].to_vec::<String>()?, ["é", ""]);
        }
    }
    Ok(())
}

#[test]
fn examples_are_written_as_tensorflow_writes_them() -> Result<()> {
    let (folder, _guard) = handover("records");
    for (name, compression) in [("plain", Compression::None), ("gzip", Compression::Gzip)] {
        let mut file = RecordWriter::create(folder.join(name), compression)?;
        for i in 0..3 {
            file.write_example(&NamedTensors::from([
                ("label", tf::constant([[i as i64, -(1 << 40)]])),
                ("pixels", tf::fill([i], 0.5)),
                ("word", tf::constant(["é", ""])),
            ]))?;
        }
        file.finish()?;
        assert_eq!(records(folder.join(name))?, records(fixture("records/plain.tfrecord"))?);
    }
    assert_eq!(
        fs::read(folder.join("plain")).unwrap(),
        fs::read(fixture("records/plain.tfrecord")).unwrap()
    );
    Ok(())
}

#[test]
fn a_length_that_looks_like_a_compressions_mark_is_a_length() -> Result<()> {
    let folder = scratch();
    for len in [0, 0x78, 0x9c78, 0x8b1f] {
        let mut file = RecordWriter::create(folder.path().join("a"), Compression::None)?;
        file.write(&vec![7; len]).and(file.finish())?;
        assert_eq!(records(folder.path().join("a"))?, [vec![7; len]]);
    }
    Ok(())
}

#[test]
fn no_changed_record_is_accepted_and_a_cut_one_is_named() -> Result<()> {
    let (folder, whole) = (scratch(), fs::read(fixture("records/plain.tfrecord")).unwrap());
    let read = |bytes: &[u8]| {
        fs::write(folder.path().join("a"), bytes).unwrap();
        records(folder.path().join("a"))
    };
    for place in 0..whole.len() {
        let mut changed = whole.clone();
        changed[place] ^= 0x10;
        assert!(read(&changed).is_err(), "{place}");
    }
    assert_fails(read(&whole[..whole.len() - 5]), ErrorKind::Damaged, "record 3 of");
    assert_fails(read(b"a,b,c\n1,2,3\n4,5,6\n"), ErrorKind::Damaged, "no TFRecord file");
    assert!(read(&[])?.is_empty());
    Ok(())
}

#[test]
fn a_zlib_file_is_read_with_a_small_window_and_joined_to_another() -> Result<()> {
    let folder = scratch();
    let read = |bytes: &[u8]| {
        fs::write(folder.path().join("a"), bytes).unwrap();
        records(folder.path().join("a"))
    };
    // What TensorFlow writes with `TFRecordOptions("ZLIB", window_bits=12)`.
    let hello = b"\x48\x89\x63\x65\x80\x80\x57\x9b\x58\xec\x32\x52\x73\x72\xf2\x77\xcb\xcb\x48\
                  \x02\x00\x29\x61\x05\x07";
    assert_eq!(read(hello)?, [b"hello"]);
    assert_eq!(read(&hello.repeat(3))?, [b"hello"; 3]);
    for len in 1..hello.len() {
        assert!(read(&[hello, &hello[..len]].concat()).is_err(), "{len}");
    }
    Ok(())
}

#[test]
fn what_an_example_cannot_hold_is_refused() -> Result<()> {
    let folder = scratch();
    let mut file = RecordWriter::create(folder.path().join("a"), Compression::Gzip)?;
    assert_fails(file.write_example(&[("n", [u64::MAX])].into()), ErrorKind::OutOfRange, "\"n\"");
    assert_fails(file.write_example(&[("x", [1e300])].into()), ErrorKind::OutOfRange, "\"x\"");
    assert_fails(
        file.write_example(&[("z", tf::complex(c(1), c(2)))].into()),
        ErrorKind::DType,
        "complex64",
    );
    drop(file);
    assert!(listing(&folder).is_empty());
    Ok(())
}

#[test]
fn a_dropped_writer_keeps_its_records_under_another_name() -> Result<()> {
    let folder = scratch();
    for (record, compression) in [(b"one", Compression::Gzip), (b"two", Compression::None)] {
        RecordWriter::create(folder.path().join("a"), compression)?.write(record)?;
    }
    assert_eq!(listing(&folder), ["a.unfinished", "a.unfinished-2"]);
    assert_eq!(records(folder.path().join("a.unfinished"))?, [b"one"]);
    assert_eq!(records(folder.path().join("a.unfinished-2"))?, [b"two"]);
    Ok(())
}
