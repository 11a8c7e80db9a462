//! Writes the fuzzers' first inputs: `seeds CORPUS [MODEL]...`. A model is a SavedModel, or an
//! unzipped `.keras` file.

use std::path::PathBuf;
use std::{env, fs, io};

use tapeflow_tests::damage::{Files, Target};

fn main() -> io::Result<()> {
    let mut paths = env::args_os().skip(1).map(PathBuf::from);
    let corpus = paths.next().ok_or(io::Error::other("name the folder of the corpus"))?;
    let (of_keras, saved): (Vec<_>, Vec<_>) =
        paths.partition(|model| model.join("config.json").exists());
    for (target, name) in Target::ALL {
        let mut seeds = target.seeds();
        let more = match target {
            Target::Model => &saved[..],
            Target::Keras => &of_keras,
            _ => &[],
        };
        seeds.extend(more.iter().map(|model| Files::read(model)));
        fs::create_dir_all(corpus.join(name))?;
        for (number, files) in seeds.into_iter().enumerate() {
            fs::write(corpus.join(name).join(format!("seed-{number}")), files.trimmed().pack())?;
        }
    }
    Ok(())
}
