//! A folder of images, read as Keras's `image_dataset_from_directory` reads one.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use tapeflow::image::ResizeMethod;
use tapeflow::io::{self, NamedTensors};
use tapeflow::{self as tf, DType, Tensor};

use super::input::Input;
use super::paths::Paths;
use super::source::{CLASS, Column, Examples, Request, Source};
use crate::messages::note;

/// How far below a class's folder an image may lie. Links can make a circle.
const MAX_DEPTH: usize = 16;

pub(super) fn is_image(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    matches!(extension.to_str(), Some("bmp" | "gif" | "jpeg" | "jpg" | "png"))
}

/// The way from an image's file to an example.
pub(super) struct Decoder {
    size: [usize; 2],
    channels: usize,
    layout: Layout,
    dtype: DType,
}

enum Layout {
    ChannelsLast,
    ChannelsFirst,
    NoChannels,
    /// Grey pixels in one row. Nothing tells what size to resize them to.
    Flat(usize),
    /// The model decodes the file itself.
    Encoded,
}

impl Decoder {
    pub(super) fn of(input: &Input, default: [usize; 2]) -> Result<Self> {
        let (sides, channels, layout) = match input.row()[..] {
            [] | [Some(1) | None] if input.is_text() => ([None; 2], 0, Layout::Encoded),
            [height, width, channels @ (None | Some(1 | 3 | 4))] => {
                ([height, width], channels.unwrap_or(3), Layout::ChannelsLast)
            }
            [Some(channels @ (1 | 3 | 4)), height, width] => {
                ([height, width], channels, Layout::ChannelsFirst)
            }
            [height, width] => ([height, width], 1, Layout::NoChannels),
            [Some(len)] => ([None; 2], 1, Layout::Flat(len)),
            _ => bail!("the input {:?} does not have the shape of images", input.name),
        };
        let size = [0, 1].map(|axis| sides[axis].unwrap_or(default[axis]));
        Ok(Self { size, channels, layout, dtype: input.dtype.unwrap_or(DType::F32) })
    }

    /// The pixels stay between 0 and 255, as Keras's loader leaves them.
    pub(super) fn decode(&self, file: Tensor) -> Result<Tensor> {
        if let Layout::Encoded = self.layout {
            return Ok(file);
        }
        let mut image = io::decode_image(file, self.channels);
        let own = <[usize; 2]>::try_from(&image.dims()?[..2])?;
        if own != self.size && !matches!(self.layout, Layout::Flat(_)) {
            image = tf::image::resize(image, self.size, ResizeMethod::Bilinear);
        }
        if self.dtype.is_integer() && image.dtype().is_floating() {
            image = tf::round(image);
        }
        let image = tf::cast(image, self.dtype);
        Ok(match self.layout {
            Layout::ChannelsFirst => tf::transpose(image, [2, 0, 1]),
            Layout::NoChannels => tf::squeeze(image, -1),
            Layout::Flat(len) => {
                let [height, width] = own;
                ensure!(
                    height * width == len,
                    "it has {height} by {width} pixels, and the model takes {len}"
                );
                tf::reshape(image, [len])
            }
            Layout::ChannelsLast | Layout::Encoded => image,
        })
    }
}

/// What a folder has been found to hold.
struct Listing<'a> {
    root: &'a Path,
    images: Paths,
    /// How many files are left out, and the first of them.
    strays: (usize, String),
}

impl Listing<'_> {
    /// Adds the images in `folder`, which ends in a slash, and gives the names of its folders.
    fn add_files(&mut self, folder: &str, takes_images: bool) -> Result<Vec<String>> {
        let (mut files, mut folders) = (Vec::new(), Vec::new());
        for entry in fs::read_dir(self.root.join(folder)).with_context(|| format!("{folder:?}"))? {
            let entry = entry?;
            let Ok(name) = entry.file_name().into_string() else {
                bail!("the name of {:?} is not UTF-8", entry.path());
            };
            // Systems and archivers leave these, such as `._cat.jpg`.
            if name.starts_with('.') || name == "__MACOSX" {
                continue;
            }
            let kind = entry.file_type()?;
            let is_folder = kind.is_dir() || kind.is_symlink() && entry.path().is_dir();
            if is_folder { &mut folders } else { &mut files }.push(name);
        }
        files.sort_unstable();
        for name in files {
            if takes_images && is_image(name.as_ref()) {
                self.images
                    .push(format!("{folder}{name}"))
                    .context("a temporary file for its list")?;
            } else {
                self.strays.0 += 1;
                if self.strays.0 == 1 {
                    self.strays.1 = format!("{folder}{name}");
                }
            }
        }
        folders.sort_unstable();
        Ok(folders)
    }

    fn add_all(&mut self, folder: &str) -> Result<()> {
        let depth = folder.matches('/').count();
        ensure!(depth <= MAX_DEPTH, "{folder:?} is more than {MAX_DEPTH} folders deep");
        let folders = self.add_files(folder, true)?;
        folders.iter().try_for_each(|name| self.add_all(&format!("{folder}{name}/")))
    }

    /// Adds the images of each subfolder, and gives their classes.
    fn add_classes(&mut self) -> Result<Column> {
        let (names, mut classes) = (self.add_files("", false)?, Vec::new());
        ensure!(!names.is_empty(), "it has no subfolders, of which each would be a class");
        for (class, name) in (0i32..).zip(&names) {
            self.add_all(&format!("{name}/"))?;
            if classes.len() == self.images.len() {
                note(format_args!("{name:?} holds no images, and still counts as a class"));
            }
            classes.resize(self.images.len(), class);
        }
        Ok(Column::of_classes(classes, names))
    }
}

struct Folder {
    root: PathBuf,
    images: Paths,
    input: Input,
    decoder: Decoder,
}

pub(super) fn open(path: &Path, request: &Request) -> Result<Examples> {
    let [input] = request.inputs else { bail!("images suit only a model that has one input") };
    let decoder = Decoder::of(input, request.image_size)?;
    let root = if path.is_dir() { path } else { path.parent().unwrap_or(path) };
    let mut listing = Listing { root, images: Paths::default(), strays: Default::default() };
    let mut columns = Vec::new();
    match request.columns {
        [] if path.is_dir() => listing.add_all("")?,
        [] => listing.images.push(path.file_name().unwrap_or_default().to_string_lossy().into())?,
        [CLASS] if path.is_dir() => columns.push(listing.add_classes()?),
        _ => bail!("images have no labels or weights but their subfolders' names"),
    }
    if let (count @ 1.., first) = &listing.strays {
        let which = if columns.is_empty() { "" } else { " in a class's folder" };
        note(format_args!(
            "files that are not PNG, JPEG, GIF or BMP{which} are left out: {count}, such as {first:?}"
        ));
    }
    let (root, images, input) = (root.to_owned(), listing.images, input.clone());
    Ok(Examples { source: Arc::new(Folder { root, images, input, decoder }), columns })
}

impl Source for Folder {
    fn len(&self) -> usize {
        self.images.len()
    }

    fn inputs(&self, rows: &[usize]) -> Result<NamedTensors> {
        let image = |&row: &usize| {
            let path = self.root.join(self.images.get(row)?);
            self.decoder.decode(io::read_file(&path)?).with_context(|| format!("{path:?}"))
        };
        let images = tf::stack(rows.iter().map(image).collect::<Result<Vec<_>>>()?, 0);
        Ok([(&self.input.name, self.input.fitted(images)?)].into())
    }

    fn place(&self, row: usize) -> String {
        format!("{:?}", self.images.get(row).unwrap_or_default())
    }

    /// It is of the files' names and lengths.
    fn checksum(&self) -> Result<u32> {
        (0..self.len()).try_fold(0, |crc, row| {
            let name = self.images.get(row)?;
            let len = self.root.join(&name).metadata().with_context(|| self.place(row))?.len();
            Ok(crc32c::crc32c_append(crc, format!("{name} {len}").as_bytes()))
        })
    }

    fn files(&self) -> Result<Option<Vec<String>>> {
        Ok(Some((0..self.len()).map(|row| self.images.get(row)).collect::<Result<_, _>>()?))
    }

    fn flaw(&self, _: fn(&Tensor) -> Tensor) -> Result<Option<(String, String)>> {
        Ok(None)
    }
}
