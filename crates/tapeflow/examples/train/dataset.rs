//! Labelled images, from files in MNIST's IDX format.

use std::error::Error;
use std::io::Read;
use std::path::Path;

use flate2::read::MultiGzDecoder;
use tapeflow::{self as tf, DType, Tensor};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// `f32` images of shape `[count, height, width, 1]`, and their `i64` labels.
pub(crate) type Examples = (Tensor, Tensor);

pub(crate) struct Dataset {
    pub(crate) train: Examples,
    pub(crate) test: Examples,
    pub(crate) height: usize,
    pub(crate) width: usize,
    pub(crate) classes: usize,
}

const FILES: [&str; 4] = [
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
];

/// The UCI handwritten digits, by E. Alpaydin and C. Kaynak, CC BY 4.0; see `digits/README.md`.
const DIGITS: [&[u8]; 4] = [
    include_bytes!("digits/train-images-idx3-ubyte.gz"),
    include_bytes!("digits/train-labels-idx1-ubyte.gz"),
    include_bytes!("digits/t10k-images-idx3-ubyte.gz"),
    include_bytes!("digits/t10k-labels-idx1-ubyte.gz"),
];

impl Dataset {
    pub(crate) fn digits() -> Result<Self> {
        Self::parse(DIGITS)
    }

    pub(crate) fn read(folder: &Path) -> Result<Self> {
        let [a, b, c, d] = FILES.map(|name| read_file(folder, name));
        Self::parse([&a?, &b?, &c?, &d?])
    }

    fn parse(files: [&[u8]; 4]) -> Result<Self> {
        let array = |index: usize, rank| {
            parse_idx(files[index], rank).map_err(|error| format!("{}: {error}", FILES[index]))
        };
        let (train, test) = ((array(0, 3)?, array(1, 1)?), (array(2, 3)?, array(3, 1)?));
        let size = train.0.dims()?[1..].to_vec();
        for ((images, labels), name) in [(&train, FILES[0]), (&test, FILES[2])] {
            let (found, expected) = (images.dims()?, [labels.dims()?, &size].concat());
            if found != expected {
                return Err(format!(
                    "{name} has shape {found:?}, but the other files call for {expected:?}"
                )
                .into());
            }
        }

        let largest = |bytes: &Tensor| tf::reduce_max(bytes, ..).scalar::<u8>();
        let (white, classes) = (largest(&train.0)?.max(1), usize::from(largest(&train.1)?) + 1);
        let prepare = |(images, labels)| {
            (
                tf::expand_dims(tf::cast(images, DType::F32) / white, -1),
                tf::cast(labels, DType::I64),
            )
        };
        Ok(Self {
            train: prepare(train),
            test: prepare(test),
            height: size[0],
            width: size[1],
            classes,
        })
    }
}

/// Reads `name`, which some copies of MNIST spell with a dot before `idx`.
fn read_file(folder: &Path, name: &str) -> Result<Vec<u8>> {
    let names = [name.to_owned(), name.replace("-idx", ".idx")];
    let mut paths =
        names.iter().flat_map(|name| [folder.join(name), folder.join(format!("{name}.gz"))]);
    let path = paths.find(|path| path.is_file());
    let path =
        path.ok_or_else(|| format!("{} has no file {name} or {name}.gz", folder.display()))?;
    Ok(std::fs::read(&path).map_err(|error| format!("{}: {error}", path.display()))?)
}

/// An IDX array: two zero bytes, 8 for unsigned bytes, the rank, big-endian sizes, and the
/// elements.
fn parse_idx(file: &[u8], rank: u8) -> Result<Tensor> {
    let mut reader: Box<dyn Read> = match file {
        [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(file)),
        _ => Box::new(file),
    };
    let mut header = vec![0; 4 + 4 * usize::from(rank)];
    if reader.read_exact(&mut header).is_err() || header[..4] != [0, 0, 8, rank] {
        return Err(format!("this is not an IDX file of unsigned bytes with {rank} axes").into());
    }
    let dims: Vec<u32> =
        header[4..].as_chunks().0.iter().copied().map(u32::from_be_bytes).collect();
    let len = dims.iter().fold(1u64, |len, &size| len.saturating_mul(size.into()));

    let mut elements = Vec::new();
    reader.take(len.saturating_add(1)).read_to_end(&mut elements)?;
    match elements.len() as u64 {
        _ if len == 0 => Err(format!("its shape {dims:?} is empty").into()),
        found if found < len => Err(format!("it ends after {found} of its {len} elements").into()),
        found if found > len => Err(format!("it goes on after its {len} elements").into()),
        _ => Ok(Tensor::from_vec(elements, dims)?),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IMAGES: [u8; 20] = [0, 0, 8, 3, 0, 0, 0, 2, 0, 0, 0, 1, 0, 0, 0, 2, 0, 50, 100, 200];
    const LABELS: [u8; 10] = [0, 0, 8, 1, 0, 0, 0, 2, 4, 1];

    #[test]
    fn plain_gzipped_and_dotted_files_are_read_alike() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let mut gzipped = Vec::new();
        flate2::read::GzEncoder::new(&IMAGES[..], flate2::Compression::fast())
            .read_to_end(&mut gzipped)?;
        std::fs::write(folder.path().join("train-images-idx3-ubyte.gz"), gzipped)?;
        std::fs::write(folder.path().join("train-labels.idx1-ubyte"), LABELS)?;
        std::fs::write(folder.path().join("t10k-images-idx3-ubyte"), IMAGES)?;
        // A browser may unpack a download and keep its name.
        std::fs::write(folder.path().join("t10k-labels-idx1-ubyte.gz"), LABELS)?;

        let data = Dataset::read(folder.path())?;

        assert_eq!((data.height, data.width, data.classes), (1, 2, 5));
        for (images, labels) in [data.train, data.test] {
            assert_eq!(images.to_vec::<f32>()?, [0.0, 0.25, 0.5, 1.0]);
            assert_eq!(labels.to_vec::<i64>()?, [4, 1]);
        }
        Ok(())
    }

    #[test]
    fn a_bad_file_is_named_with_its_fault() {
        let fault = |images: &[u8]| {
            Dataset::parse([&IMAGES, &LABELS, images, &LABELS]).err().unwrap().to_string()
        };
        assert_eq!(
            fault(&IMAGES[..19]),
            "t10k-images-idx3-ubyte: it ends after 3 of its 4 elements"
        );
        assert!(fault(&[&IMAGES[..], &[0]].concat()).contains("goes on"));
        assert!(fault(&LABELS).contains("not an IDX file"));
        assert!(fault(DIGITS[2]).contains("[360, 8, 8]"));
    }
}
