// The Python module leadout.kernels._drafting. Its types are in _drafting.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <cmath>

#include "lookup.h"
#include "matching.h"
#include "planner.h"
#include "recycling.h"
#include "slots.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace leadout::drafting;

namespace {

using IdsIn = nb::ndarray<const int32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

nb::ndarray<nb::numpy, int32_t> as_array(Ids ids) {
  auto* owned = new Ids(std::move(ids));
  owned->reserve(1);  // or an empty array would have a null pointer
  nb::capsule owner(owned, [](void* held) noexcept { delete static_cast<Ids*>(held); });
  return {owned->data(), {owned->size()}, owner};
}

nb::tuple as_tuple(const Ids& ids) { return nb::tuple(nb::cast(ids)); }

// Any sequence of ids.
Tokens as_tokens(nb::handle ids) {
  if (nb::isinstance<Tokens>(ids)) return nb::cast<const Tokens&>(ids);
  return Tokens(nb::cast<Ids>(ids));
}

Keep as_keep(nb::handle function) {
  return
      [function](int length, const Ids& slots) { return nb::cast<int>(function(length, slots)); };
}

nb::object item(const Tokens& text, nb::handle index) {
  if (nb::isinstance<nb::slice>(index)) {
    auto [start, stop, step, _] = nb::borrow<nb::slice>(index).compute(text.size());
    if (step == 1) return nb::cast(text.slice(int(start), int(stop)));
    return nb::cast(text.slice(0, text.size()))[index];
  }
  int at = nb::cast<int>(index);
  if (at < -text.size() || at >= text.size()) throw nb::index_error("no such token");
  return nb::int_(text[at < 0 ? at + text.size() : at]);
}

void bind_tokens(nb::module_& module) {
  nb::class_<Tokens>(module, "Tokens")
      .def_static("of", &as_tokens)
      .def("__len__", &Tokens::size)
      .def("__getitem__", &item)
      .def("__iter__",
           [](const Tokens& text) { return nb::iter(nb::cast(text.slice(0, text.size()))); })
      .def("extended", [](const Tokens& text, const Ids& ids) { return text.extended(ids); })
      .def("with_drafts", [](const Tokens& text, const Ids& ids) { return text.with_drafts(ids); })
      .def("prefix", &Tokens::prefix)
      .def("array", [](const Tokens& text) { return as_array(text.slice(0, text.size())); })
      .def("distinct", [](const Tokens& text) { return as_array(text.distinct()); })
      .def("equals", &Tokens::equals)
      .def("shared_length", &Tokens::shared_length);
  module.def("split", [](nb::handle ids, int last) {
    Tokens text = as_tokens(ids);
    int start = std::clamp(text.size() - last, 0, text.size());
    return std::pair(text.prefix(start), as_tuple(text.slice(start, text.size())));
  });

  nb::class_<Slots>(module, "Slots")
      .def(nb::init<Tokens, bool>())
      .def("copy", [](const Slots& slots) { return slots; })
      .def_prop_ro("trunk", [](const Slots& slots) { return slots.trunk(); })
      .def_prop_ro("committed", [](const Slots& slots) { return slots.trunk().size(); })
      .def_prop_ro("length", &Slots::length)
      .def("resolve",
           [](Slots& slots, int32_t first, const Ids& ids) { slots.resolve({first, ids}); })
      .def("find", [](const Slots& slots, nb::handle text,
                      int length) { return slots.find(as_tokens(text).prefix(length)); })
      .def("rewind", [](Slots& slots, const Tokens& text,
                        nb::handle keep) { slots.rewind(text, as_keep(keep)); })
      .def("prefill", [](Slots& slots, const Tokens& text, int rows,
                         nb::handle keep) { return slots.prefill(text, rows, as_keep(keep)); })
      .def("score", [](Slots& slots, nb::handle text, std::vector<Ids> paths, nb::handle keep) {
        Addition added = slots.score(as_tokens(text), std::move(paths), as_keep(keep));
        return nb::make_tuple(added.tokens, added.parents, added.scored, added.rows,
                              added.moves_text);
      });
}

void bind_tree(nb::module_& module) {
  nb::class_<Tree>(module, "Nodes")
      .def(nb::init<Tokens, Ids, int>())
      .def_prop_ro("tokens", [](const Tree& tree) { return tree.text(); })
      .def_prop_ro("scored", &Tree::scored)
      .def_prop_ro("drafted", &Tree::drafted)
      .def("paths",
           [](const Tree& tree) {
             std::vector<Ids> paths;
             for (int node : tree.scored()) paths.push_back(tree.path(node));
             return paths;
           })
      .def("depths",
           [](const Tree& tree) {
             Ids depths;
             for (int node : tree.scored()) depths.push_back(tree[node].depth);
             return depths;
           })
      .def("path", [](const Tree& tree, int node) { return as_tuple(tree.path(node)); })
      .def("text_at",
           [](const Tree& tree, int node) { return tree.text().with_drafts(tree.path(node)); })
      .def("token", [](const Tree& tree, int node) { return tree[node].token; })
      .def("depth", [](const Tree& tree, int node) { return tree[node].depth; })
      .def("place", [](const Tree& tree, int node) { return tree[node].place; })
      .def("acceptance", [](const Tree& tree, int node) { return tree[node].acceptance; })
      .def("was_queried", [](const Tree& tree, int node) { return tree[node].queried != 0; })
      .def("proposals",
           [](const Tree& tree, int node, int drafter) {
             std::vector<std::pair<int, double>> named;
             tree.for_children(node, [&](int child) {
               double confidence = tree[child].confidence.at(drafter);
               if (tree[child].named >> drafter & 1) named.emplace_back(child, confidence);
             });
             return named;
           })
      .def("ends_at", &Tree::ends_at)
      .def("find", [](const Tree& tree, const Ids& path) { return tree.find(path); })
      .def("chain", &Tree::chain)
      .def(
          "attach",
          [](Tree& tree, int onto, int drafter, Ids tokens,
             std::optional<std::vector<double>> confidence, std::optional<Ids> parents, int limit,
             bool one_branch) {
            Draft draft{std::move(tokens), std::move(confidence), std::move(parents)};
            return tree.attach(onto, drafter, draft, limit, one_branch);
          },
          "onto"_a, "drafter"_a, "tokens"_a, "confidence"_a.none(), "parents"_a.none(), "limit"_a,
          "one_branch"_a)
      .def("resolve",
           [](Tree& tree, int32_t first, const Ids& ids) { return tree.resolve({first, ids}); })
      .def("remove", &Tree::remove)
      .def("cut_children", &Tree::cut_children)
      .def("start_from", &Tree::start_from)
      .def("add_scored", [](Tree& tree, const Ids& drafts) { tree.add_scored(drafts); })
      .def("scored_child", &Tree::scored_child)
      .def("likeliest_chain",
           [](const Tree& tree, int node) { return as_tuple(tree.likeliest_chain(node)); })
      .def("outcomes", [](const Tree& tree, int drafter, const Ids& accepted) {
        return tree.outcomes(drafter, accepted);
      });
  module.attr("NOT_A_TOKEN") = Tree::kNotAToken;
}

void bind_drafters(nb::module_& module) {
  nb::class_<TreeDrafter>(module, "TreeDrafter").def("candidates", &TreeDrafter::candidates);
  nb::class_<LookupIndex, TreeDrafter>(module, "LookupIndex").def(nb::init<Ids>());
  nb::class_<RecyclingTable, TreeDrafter>(module, "RecyclingTable")
      .def(nb::init<size_t>())
      .def("__len__", &RecyclingTable::size)
      .def("learn", &RecyclingTable::learn);
  module.attr("RECYCLED_CANDIDATES") = RecyclingTable::kCandidates;
  module.attr("LONGEST_MATCH") = kLongestMatch;
  module.def("longest_match", [](const Ids& text, IdsIn within, size_t from) {
    Match match = longest_match(text, {within.data(), within.size()}, from);
    return std::pair(match.end, match.length);
  });
  module.def("softmax", [](std::vector<double> scores, double scale, size_t count) {
    double best = scores.empty() ? 0 : scores[0], total = 0;
    for (double& score : scores) total += score = std::exp((score - best) * scale);
    scores.resize(std::min(count, scores.size()));
    for (double& score : scores) score /= total;
    return scores;
  });
}

void bind_planner(nb::module_& module) {
  module.attr("MAX_ROWS") = kMaxRows;
  nb::class_<RowCosts>(module, "RowCosts")
      .def(nb::init<bool>(), "flat"_a = false)
      .def("__call__", &RowCosts::operator())
      .def("observe", &RowCosts::observe);
  nb::class_<DrafterRecord>(module, "DrafterRecord")
      .def("__init__", [](DrafterRecord* record, int block) { new (record) DrafterRecord{block}; })
      .def_ro("hit_rate", &DrafterRecord::hit_rate)
      .def_ro("prefilled", &DrafterRecord::prefilled)
      .def_prop_ro("probe_due", &DrafterRecord::probe_due)
      .def("query_seconds",
           [](const DrafterRecord& record, int queries) { return record.totals->costs(queries); })
      .def("record_prefill",
           [](DrafterRecord& record, int tokens, double seconds) {
             record.totals->prefill_costs.observe(tokens, seconds);
           })
      .def("record_outcome", &DrafterRecord::record_outcome);
  nb::class_<CallTimer>(module, "CallTimer").def("observe", &CallTimer::observe);

  nb::class_<Planner>(module, "Planner")
      .def(nb::init<std::shared_ptr<RowCosts>, std::vector<DrafterRecord>, int>())
      .def("for_new_sequence", &Planner::for_new_sequence)
      .def("drafter", &Planner::drafter, nb::rv_policy::reference_internal)
      .def("set_missing", &Planner::set_missing)
      .def("would_query", &Planner::would_query)
      .def("begin_step", &Planner::begin_step)
      .def_prop_ro("may_draft", &Planner::may_draft)
      .def_prop_ro("rows_are_cheap", &Planner::rows_are_cheap)
      .def_rw("still_drafting", &Planner::still_drafting)
      .def(
          "grow",
          [](Planner& planner, Tree& tree, const TreeDrafters& drafters, int depth,
             nb::handle allows) {
            Grammar grammar;
            if (!allows.is_none()) grammar = [&](int node) { return nb::cast<bool>(allows(node)); };
            planner.grow(tree, drafters, depth, grammar);
          },
          "tree"_a, "drafters"_a, "depth"_a, "allows"_a.none())
      .def("nodes_to_expand", &Planner::nodes_to_expand)
      .def("select", &Planner::select)
      .def("add_pending",
           [](const Planner& planner, Tree& tree, int onto, int drafter,
              const std::vector<Ids>& levels) { planner.add_pending(tree, onto, drafter, levels); })
      .def("extends_chain", &Planner::extends_chain)
      .def("chain_length", &Planner::chain_length)
      .def("explore", &Planner::explore)
      .def_prop_ro("rate", &Planner::rate)
      .def("row_price", &Planner::row_price)
      .def_static("record_call", &Planner::record_call, "served"_a, "drafter"_a, "seconds"_a.none())
      .def("end_step", [](Planner& planner, const Tree& tree, const Ids& nodes, const Ids& tokens,
                          int generated) { planner.end_step(tree, nodes, tokens, generated); });
}

}  // namespace

NB_MODULE(_drafting, module) {
  nb::set_leak_warnings(false);  // an engine that lives until exit is no leak
  bind_tokens(module);
  bind_tree(module);
  bind_drafters(module);
  bind_planner(module);
}
