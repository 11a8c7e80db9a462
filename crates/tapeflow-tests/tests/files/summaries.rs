//! What these write is also read by TensorBoard itself, in the tests under `handover`.

use std::path::Path;

use prost::Message;
use tapeflow::data::RecordReader;
use tapeflow::summary::Writer;
use tapeflow::{TensorSpec, saved_model::Exporter};
use tapeflow_formats::proto::Event;

use crate::prelude::*;
use crate::{handover, listing, scratch};

fn events(folder: &Path) -> Vec<Event> {
    let records = RecordReader::open(folder.join(&listing(folder)[0])).unwrap();
    records.map(|record| Event::decode(&*record.unwrap()).unwrap()).collect()
}

#[test]
fn a_traced_function_writes_at_every_call_and_not_when_it_is_drawn() -> Result<()> {
    let (folder, _guard) = handover("events");
    let (writer, steps) = (Writer::new(&folder)?, Variable::builder(0i64).name("steps").build()?);
    let step = tf::function(|x: Tensor| {
        let halved = tf::cond(tf::greater(&steps, 0), || Ok(&x / 2), || Ok(x.clone()))?;
        writer.scalar("sum/é", tf::reduce_sum(halved, ..), &steps)?;
        steps.assign_add(1)
    });
    writer.function_graph(&step, c([1, 2]))?;
    (0..3).try_for_each(|i| step.call(c([1, i])))?;
    writer.histogram("values", [0.0, 0.5, 2.5, 30.0, f64::NAN], 7)?;
    writer.image("picture", [[[[1.0, 0.0, 0.5], [2.0, -1.0, 0.25]]]], 7)?;

    let events = events(&folder);
    let scalar = |event: &Event| Some((event.step, event.summary.as_ref()?.values[0].scalar?));
    assert_eq!(
        events.iter().filter_map(scalar).collect::<Vec<_>>(),
        [(0, 1.0), (1, 1.0), (2, 1.5)]
    );
    let nodes = &events[1].graph.as_ref().unwrap().nodes;
    for input in nodes.iter().flat_map(|node| &node.inputs) {
        let name = input.trim_start_matches('^').split(':').next().unwrap();
        assert_eq!(nodes.iter().filter(|node| node.name == name).count(), 1, "{input}");
    }
    assert!(nodes.iter().any(|node| node.name == "variables/steps"));
    Ok(())
}

#[test]
fn what_cannot_be_shown_is_refused_and_not_written() -> Result<()> {
    let folder = scratch();
    let writer = Writer::new(&folder)?;
    assert_fails(writer.scalar("a", [1, 2], 0), ErrorKind::Shape, "one number");
    assert_fails(writer.scalar("a", 1, 0.5), ErrorKind::InvalidArgument, "one integer");
    assert_fails(writer.histogram("", 1, 0), ErrorKind::InvalidArgument, "a name");
    assert_fails(
        writer.image("a", tf::ones([1, 2, 2, 5], DType::U8), 0),
        ErrorKind::Shape,
        "1 to 4 channels",
    );
    let exported = Exporter::new(&v(1)).signature(
        "f",
        [("x", TensorSpec::new(DType::F32, []))],
        |inputs| writer.scalar("a", &inputs["x"], 0).map(|()| inputs.clone()),
    )?;
    assert_fails(
        exported.save(folder.path().join("model")),
        ErrorKind::Unsupported,
        "outside the exported function",
    );
    assert_eq!(events(folder.path()).len(), 1);
    Ok(())
}
