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
fn what_an_example_cannot_hold_is_refused_and_an_unfinished_file_never_appears() -> Result<()> {
    let folder = scratch();
    let mut file = RecordWriter::create(folder.path().join("a"), Compression::Gzip)?;
    assert_fails(file.write_example(&[("n", [u64::MAX])].into()), ErrorKind::OutOfRange, "\"n\"");
    assert_fails(
        file.write_example(&[("z", tf::complex(c(1), c(2)))].into()),
        ErrorKind::DType,
        "complex64",
    );
    file.write(b"one")?;
    drop(file);
    assert!(listing(&folder).is_empty());
    Ok(())
}
