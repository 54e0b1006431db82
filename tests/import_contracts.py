"""A contract for import-linter, whose `acyclic_siblings` does not look at `__init__.py`."""

from importlinter import Contract, ContractCheck, output


class AcyclicPackages(Contract):
    """No package imports a module that imports it back, however indirectly."""

    def check(self, graph, verbose):
        circles = [
            (package, *chain)
            for package in sorted(graph.modules)
            if not graph.is_module_squashed(package) and graph.find_children(package)
            for module in graph.find_modules_directly_imported_by(package)
            if (chain := graph.find_shortest_chain(module, package))
        ]
        return ContractCheck(kept=not circles, metadata={"circles": circles})

    def render_broken_contract(self, check):
        for circle in check.metadata["circles"]:
            output.print_error(" -> ".join(circle))
