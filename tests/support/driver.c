// Calls the C core as engines/backends/core/csrc/module.c does, with the arguments that emulated.py sends.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core.h"

int main(void) {
    static Core *cores[4096];
    int64_t call[2], opened = 0;
    while (fread(call, sizeof call, 1, stdin)) {
        struct { int64_t bytes; double number; } heads[32];
        void *t[32] = {0};   // arrays
        double n[32] = {0};  // numbers
        for (int i = 0; i < call[1]; i++) {
            if (!fread(&heads[i], sizeof *heads, 1, stdin)) return 1;
            n[i] = heads[i].number;
            t[i] = heads[i].bytes ? malloc(heads[i].bytes) : NULL;
            if (t[i] && !fread(t[i], heads[i].bytes, 1, stdin)) return 1;
        }
        Core *core = call[0] == 7 ? NULL : cores[(int)n[0]];  // a rotation starts with a position
        const Router router = {n[1], n[2], n[3], n[4], n[5], n[6], t[7], t[8]};  // where the call has one
        switch (call[0]) {
        case 0: if (core_instruction_set(n[0])) strcpy(t[1], core_instruction_set(n[0])); break;
        case 1: cores[++opened] = core_open(t[0], n[1]); break;
        case 2: core_embed((int)n[0], t[4], t[5], t[6], n[1], n[3]); break;
        case 3: core_linear(core, (int)n[1], t[5], t[6], t[7], t[8], n[2], n[4], n[3]); break;
        case 4: core_rms_norm(core, t[7], t[6], t[8], n[1], n[2], n[3], n[4], n[5]); break;
        case 5: core_gate(core, t[4], t[5], n[1], n[2], n[3]); break;
        case 6: core_soft_cap(core, t[4], n[1], n[2], n[3]); break;
        case 7: core_rotation(t[4], t[5], n[0], n[1], n[2], n[3]); break;
        case 8: core_rope(core, t[7], t[6], n[1], n[2], n[3], n[4], n[5]); break;
        case 9:
            core_experts(core, &(Experts){t[16], t[17], t[21], t[22], t[23], (int)n[9], (int)n[10], n[20], n[11], n[12],
                                          router, n[13], n[14], n[15], t[18], t[19]});
            break;
        case 10: core_route(core, &router, t[10], t[11], t[12], n[9]); break;
        case 11: core_mix(core, t[4], t[5], t[6], n[1], n[2], n[3]); break;
        case 12:
            core_attend(core, &(Attention){t[16], t[15], t[13], t[14], t[17],
                                           n[2], n[3], n[4], n[5], n[11], n[6], n[7], n[8], n[9], n[10], t[12]});
            break;
        case 13:
            for (int i = 6; i < call[1]; i += 2) core_low_rank(core, t[4], t[5], &(Term){t[i], t[i + 1]}, 1);
            break;
        case 14: core_quantize(core, (int)n[1], t[4], t[5], n[2] / PANEL, n[3] / GROUP); break;
        case 15: core_stacked_linear(core, (int)n[1], t[6], t[7], t[8], n[2], n[3], n[5], n[4]); break;
        case 16: core_set_table((int)n[0], t[2], n[1]); break;
        case 17:
            core_delta_net(core, &(DeltaNet){n[3], n[4], n[5], n[6], n[7], n[8], n[9], t[10], t[11], t[12], t[13],
                                             t[14], t[16], t[17], t[18], t[19]}, n[1]);
            break;
        case 18: core_sigmoid_gate(core, t[4], t[5], n[1], n[2], n[3]); break;
        }
        for (int i = 0; i < call[1]; i++) {
            if (t[i]) fwrite(t[i], heads[i].bytes, 1, stdout);
            free(t[i]);
        }
        fwrite(&opened, sizeof opened, 1, stdout);
        fflush(stdout);
    }
}
