//! Writes the fuzzers' first inputs: `seeds CORPUS [SAVED_MODEL]...`.

use std::path::PathBuf;
use std::{env, fs, io};

use tapeflow_tests::damage::{Files, Target};

fn main() -> io::Result<()> {
    let mut paths = env::args_os().skip(1).map(PathBuf::from);
    let corpus = paths.next().ok_or(io::Error::other("name the folder of the corpus"))?;
    for (target, name) in Target::ALL {
        let mut seeds = target.seeds();
        if let Target::Model = target {
            seeds.extend(paths.by_ref().map(|model| Files::read(&model)));
        }
        fs::create_dir_all(corpus.join(name))?;
        for (number, files) in seeds.into_iter().enumerate() {
            fs::write(corpus.join(name).join(format!("seed-{number}")), files.trimmed().pack())?;
        }
    }
    Ok(())
}
